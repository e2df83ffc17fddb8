"""Every rule, by the name of its header and of its namespace."""

RULES = [
    "adam",
    "descent",
    "recode",
    "lars",
    "lars_gradient",
    "sgd",
    "rmsprop",
    "adagrad",
    "adadelta",
    "adamax",
    "nadam",
    "ftrl",
    "lion",
    "lamb",
    "adafactor",
    "rowwise_adagrad",
]

# For the files that include core/catalog.h.
CATALOG_FLAG = "-DFUSEDOPT_RULES=" + "".join(["FUSEDOPT_EACH(%s)" % rule for rule in RULES])

def flags_of(rule):
    """For a file that is compiled once per rule, so that editing one rebuilds one."""
    return ["-DFUSEDOPT_RULE=" + rule, "-include", "tf_ops/core/rules/%s.h" % rule]
