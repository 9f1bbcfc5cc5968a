"""The papers' published metrics. Teneggi's AUCs and p-values are recomputed from the authors' scores for each scan."""

import pandas as pd

_SLICES = ("accuracy", "F1", "kappa")
_SCANS = (*_SLICES, "AUC-ROC", "AUC-PR")
_LOPEZ_PEREZ = {
    "att-cnn": ((0.923, 0.773, 0.727), (0.781, 0.811, 0.569, 0.951, 0.841), (0.655, 0.700, 0.359, 0.906, 0.765)),
    "vgpmil": ((0.938, 0.766, 0.731), (0.780, 0.814, 0.567, 0.964, 0.846), (0.639, 0.693, 0.335, 0.906, 0.761)),
    "dgpmil2": ((0.929, 0.781, 0.739), (0.825, 0.839, 0.654, 0.957, 0.961), (0.717, 0.735, 0.461, 0.909, 0.889)),
    "dgpmil3": ((0.927, 0.776, 0.732), (0.805, 0.824, 0.614, 0.953, 0.956), (0.713, 0.733, 0.455, 0.906, 0.886)),
    "dgpmil4": ((0.928, 0.780, 0.737), (0.809, 0.827, 0.622, 0.951, 0.955), (0.701, 0.728, 0.436, 0.904, 0.874)),
}
_ABLATIONS = {
    "inducing=10": ((0.829, 0.953, 0.954), (0.714, 0.899, 0.853)),
    "inducing=50": ((0.834, 0.954, 0.960), (0.734, 0.911, 0.887)),
    "inducing=500": ((0.835, 0.956, 0.962), (0.731, 0.913, 0.893)),
    "width=10": ((0.837, 0.957, 0.964), (0.733, 0.914, 0.902)),
    "width=50": ((0.0, 0.5, 0.48), (0.0, 0.5, 0.418)),
}
_MNIST = {  # accuracy and log loss of VGPMIL, DGPMIL2, DGPMIL3 and DGPMIL4
    ("PCA", "slices"): ((0.9767, 0.6006), (0.9896, 0.2672), (0.9913, 0.2638), (0.9909, 0.2602)),
    ("PCA", "scans"): ((0.8496, 0.4016), (0.9586, 0.2859), (0.9760, 0.2531), (0.9760, 0.2517)),
    ("raw", "slices"): ((0.1135, 0.6931), (0.9857, 0.2729), (0.9930, 0.2655), (0.9932, 0.2533)),
    ("raw", "scans"): ((0.4978, 0.6931), (0.9304, 0.3113), (0.9717, 0.2519), (0.9652, 0.2598)),
}
_TENEGGI = {  # strong, then weak
    ("rsna", "scans", "AUC-ROC"): (0.9606, 0.9597),
    ("cq500", "scans", "AUC-ROC"): (0.9009, 0.9207),
    ("ct-ich", "scans", "AUC-ROC"): (0.9238, 0.9544),
    ("cq500", "Grad-CAM", "mean Dice"): (0.54, 0.52),
    ("cq500", "h-Shap", "mean Dice"): (0.54, 0.51),
    ("cq500", "Grad-CAM", "median Dice"): (0.57, 0.53),
    ("cq500", "h-Shap", "median Dice"): (0.56, 0.53),
    ("ct-ich", "Grad-CAM", "mean Dice"): (0.32, 0.31),
    ("ct-ich", "h-Shap", "mean Dice"): (0.31, 0.33),
    ("ct-ich", "Grad-CAM", "median Dice"): (0.29, 0.29),
    ("ct-ich", "h-Shap", "median Dice"): (0.29, 0.32),
}
_BUDGET = {"rsna": (0.87, 0.95), "cq500": (0.77, 0.81), "ct-ich": (0.75, 0.88)}  # AUC from 10,000 labels
_SECTION_RECALL = (
    ("strong", "rsna", "probability", 0.62), ("weak", "rsna", "h-Shap", 0.62), ("weak", "rsna", "attention", 0.63),
    ("strong", "ct-ich", "probability", 0.53), ("weak", "ct-ich", "h-Shap", 0.73),
)  # fmt: skip
_DELONG = {"rsna": 0.636, "cq500": 0.032, "ct-ich": 0.147}  # The paper swaps the last two.
KEY_COLUMNS = ["model", "data", "level", "measure"]


def get_published_metrics() -> pd.DataFrame:
    """Return a table of KEY_COLUMNS and "published"."""
    rows: list[tuple[str, str, str, str, float]] = []
    for model, groups in _LOPEZ_PEREZ.items():
        data_levels = ("rsna", "slices"), ("rsna", "scans"), ("cq500", "scans")
        for data_level, values in zip(data_levels, groups, strict=True):
            rows += [(model, *data_level, *pair) for pair in zip(_SCANS, values, strict=False)]
    for change, sets in _ABLATIONS.items():
        for data, values in zip(("rsna", "cq500"), sets, strict=True):
            rows += [
                (f"dgpmil2 {change}", data, "scans", *pair) for pair in zip(("F1", *_SCANS[3:]), values, strict=True)
            ]
    for (input_name, level), by_model in _MNIST.items():
        for model, values in zip(list(_LOPEZ_PEREZ)[1:], by_model, strict=True):
            rows += [
                (model, f"mnist {input_name}", level, *pair)
                for pair in zip(("accuracy", "log loss"), values, strict=True)
            ]
    for index, learner in enumerate(("strong", "weak")):
        rows += [(learner, *key, values[index]) for key, values in _TENEGGI.items()]
        rows += [(f"{learner} labels=10000", data, "scans", "AUC-ROC", aucs[index]) for data, aucs in _BUDGET.items()]
    rows += [(model, data, f"sections by {score}", "recall", value) for model, data, score, value in _SECTION_RECALL]
    rows += [("weak > strong", data, "scans", "DeLong p", p) for data, p in _DELONG.items()]
    return pd.DataFrame(rows, columns=[*KEY_COLUMNS, "published"])
