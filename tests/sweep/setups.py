"""What the sweep compiles, and how many cases it draws for each.

The sizes lie on and just past the thresholds: 4 rows and 512 rows of 8 features for the forms of a
tile, 768 for a factor of one tile, 1024 for the tiles and the SVM's block, 2048 for the symmetric
product, and 3500 for `ridge`'s default solver.
"""

from tests.sweep.draws import Setup

F32, F64 = "float32", "float64"

QUICK = {
    Setup("values", "sum", 513, 8, F32): 20,
    Setup("ridge", "rbf", 200, 3, F32, True): 60,
    Setup("ridge", "matern12", 769, 5, F64): 10,
    Setup("cg", "matern32", 300, 2, F32): 40,
    Setup("centers", "rational", 200, 4, F32, True): 40,
    Setup("descent", "periodic", 60, 2, F64): 20,
    Setup("logistic", "rbf", 100, 3, F32, True): 40,
    Setup("huber", "polynomial", 100, 3, F64): 30,
    Setup("svm", "rbf", 100, 3, F32, True): 40,
}

WHOLE = {setup: 10 * cases for setup, cases in QUICK.items()} | {
    Setup("values", "rbf", 4, 3, F32): 200,
    Setup("values", "matern12", 200, 18, F32): 100,
    Setup("values", "matern12", 512, 8, F32): 100,
    Setup("values", "matern32", 1025, 40, F32): 60,
    Setup("values", "periodic", 1024, 3, F32): 40,
    Setup("values", "rational", 2049, 3, F32): 30,
    Setup("values", "rbf", 2048, 17, F64): 30,
    Setup("loo", "rbf", 100, 3, F32): 300,
    Setup("loo", "matern32", 769, 6, F64): 30,
    Setup("ridge", "rbf", 1, 2, F32): 200,
    Setup("ridge", "matern12", 5, 1, F32, True): 400,
    Setup("ridge", "polynomial", 100, 4, F32): 500,
    Setup("ridge", "sum", 100, 1, F64, True): 500,
    Setup("ridge", "matern32", 200, 18, F32, True): 100,
    Setup("ridge", "rbf", 200, 18, F64): 100,
    Setup("ridge", "rbf", 768, 8, F32): 60,
    Setup("ridge", "rbf", 769, 8, F32, True): 100,
    Setup("ridge", "matern32", 2049, 3, F32): 15,
    Setup("ridge", "rbf", 3500, 5, F32): 6,
    Setup("ridge", "rbf", 3501, 5, F32): 10,
    Setup("cg", "rbf", 257, 6, F64, True): 300,
    Setup("cg", "polynomial", 200, 5, F32, True): 300,
    Setup("cg", "rbf", 1025, 8, F32, True): 60,
    Setup("centers", "matern32", 300, 2, F64): 300,
    Setup("centers", "rbf", 1025, 8, F32): 50,
    Setup("descent", "rbf", 100, 3, F32, True): 300,
    Setup("descent", "rbf", 1025, 6, F32): 25,
    Setup("batches", "matern32", 100, 3, F32): 200,
    Setup("logistic", "matern32", 100, 2, F64): 400,
    Setup("logistic", "rbf", 769, 8, F32, True): 40,
    Setup("logistic", "rbf", 1025, 6, F32, True): 25,
    Setup("huber", "rbf", 100, 3, F32, True): 400,
    Setup("poisson", "rational", 100, 2, F32, True): 400,
    Setup("softmax", "rbf", 60, 3, F32, True): 300,
    Setup("logistic_descent", "rbf", 100, 3, F32): 200,
    Setup("huber_descent", "rbf", 100, 3, F32, True): 200,
    Setup("logistic_centers", "matern32", 200, 4, F32, True): 300,
    Setup("logistic_centers", "rbf", 150, 2, F64): 200,
    Setup("svm", "polynomial", 100, 3, F64): 300,
    Setup("svm", "rbf", 1023, 8, F32): 30,
    Setup("svm", "matern32", 1024, 8, F32, True): 30,
    Setup("svr", "rbf", 100, 3, F32, True): 300,
    Setup("svr", "matern12", 100, 2, F64): 300,
}
