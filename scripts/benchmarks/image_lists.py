"""The settings from which the networks of `small_networks.py` may be picked with MNIST's rows.

A certificate there is charged for all of them. A list may shrink only along with a new data set,
and one that grows after a run voids the figures.
"""

LISTS = {
    "waves": (30, 40, 50, 60, 80, 100, 120, 150, 200, 250, 300, 400, 784),
    "rise of their spectrum": (0, 0.5, 1, 2),
    "fall of their spectrum": (0, 0.5, 1, 1.5, 2, 3, 4),
    "its knee": (2, 3, 4, 5, 6, 8, 10, 14),
    "power of the pixels": (0.25, 0.5, 1),
    "constant input": (0, 0.1, 0.2, 0.5, 1),
    "activation": ("relu", "absolute", "square", "tanh", "softplus"),
    "hidden layers": (0, 1, 2, 3),
    "hidden units": (8, 12, 16, 24, 32, 48, 64, 96, 128, 256),
    "filters": (0, 4, 6, 8, 12, 16, 24, 32),
    "second filters": (0, 8, 12, 16, 24, 32),
    "their width": (3, 4, 5, 6, 7, 8, 9),
    "their stride": (1, 2, 3, 4),
    "their waves": (4, 6, 9, 12, 16, 25, 81),
    "windows": (2, 3, 4, 5, 6, 7),
    "pooling": ("mean", "root of the mean", "maximum"),
    "seed of the start": tuple(range(8)),
}
CHOICES = {name: len(values) for name, values in LISTS.items()}
