class Descent:
    pass
