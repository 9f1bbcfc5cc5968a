"""What the CLI and the widget know about training without importing it.

With PARENT_PID_VARIABLE set, `dgpmil train` exits when that process does, and prints one JSON object per line:

    {"message": str}
    {"stage": str, "completed_count": int, "total_count": int, "remaining_seconds": float, "loss": float | null}
    {"comparison": {"index": [metric], "columns": [base model, new model], "data": [[str, str]]}, "caution": str}

`caution` is empty unless the held-out set is too small for the comparison to be informative.
"""

PARENT_PID_VARIABLE = "DGPMIL_PARENT_PID"
MIN_PATIENTS_PER_CLASS = 2  # Training needs one to train on and one to hold out.
MIN_INFORMATIVE_CLASS_SIZE = 20  # scans in a comparison; even 20 of 20 has a 95% confidence interval from 83%
RECIPE_DESCRIPTIONS = {
    "adapt": "fine-tune the current model on these scans, in minutes",
    "bundled": "train the bundled model from scratch, in hours",
    **dict.fromkeys(("att-cnn", "mean-cnn", "vgpmil", "dgpmil2", "dgpmil3", "dgpmil4"), "López-Pérez 2022"),
    **dict.fromkeys(("strong", "weak"), "Teneggi 2024"),
}
