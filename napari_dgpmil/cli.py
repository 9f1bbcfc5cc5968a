"""The `dgpmil` command. Each subcommand imports only what it needs, so that all start quickly."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from .errors import UserError
from .terminal import configure_output_streams
from .training_protocol import RECIPE_DESCRIPTIONS

app = typer.Typer(
    help="Find intracranial haemorrhage (ICH) on head CT. For research use only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.callback(help=app.info.help)(configure_output_streams)
USAGE_ERROR_STATUS = 2

ModelFile = Annotated[Path | None, typer.Option("--model", help="A model file; the bundled one by default.")]
Device = Annotated[Literal["auto", "cpu", "cuda", "mps"], typer.Option(help="auto uses a GPU if there is one.")]
Threshold = Annotated[
    str | None,
    typer.Option(
        metavar="P", help="A probability, or a preset: sensitive, balanced or specific. Default: the model's."
    ),
]
PictureWindow = Annotated[Literal["brain"] | None, typer.Option(help="The window of PNG or JPEG images.")]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Change a recipe's setting.")]
Processes = Annotated[
    int, typer.Option("--processes", min=1, help="Processes on each machine for DDP, one for each GPU.")
]
Machines = Annotated[int, typer.Option("--machines", min=1, help="Machines for DDP.")]
Seed = Annotated[int, typer.Option(min=0, help="Random seed of the splits and the training.")]


@contextmanager
def _exit_on_user_error() -> Iterator[None]:
    """Print a UserError or OSError without a traceback, and exit with USAGE_ERROR_STATUS."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (UserError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(USAGE_ERROR_STATUS) from error


@app.command()
def view(
    path: Annotated[Path | None, typer.Argument(exists=True, help="A scan; a synthetic sample by default.")] = None,
    picture_window: PictureWindow = None,
) -> None:
    """Open napari with the ICH detection widget."""
    from .ui.launch import launch

    launch(path, picture_window)


@app.command()
def detect(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Scans, archives or directories of them.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each scan.")] = False,
    model_file: ModelFile = None,
    device: Device = "auto",
    threshold: Threshold = None,
    picture_window: PictureWindow = None,
    report: Annotated[
        Path | None, typer.Option(file_okay=False, metavar="DIR", help="Write the tables and exports to DIR.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the report in DIR.")] = False,
    tables_only: Annotated[bool, typer.Option("--tables-only", help="Write no images, NIfTI or DICOM to DIR.")] = False,
    identifiers: Annotated[
        bool, typer.Option("--identifiers", help="Add the patient id, study date, accession number and UIDs.")
    ] = False,
    reviews: Annotated[bool, typer.Option("--reviews", help="Add your reviews, and use your edited masks.")] = False,
    jobs: Annotated[int, typer.Option(min=1, metavar="N", help="Assess N scans at once, in N processes.")] = 1,
) -> None:
    """Assess scans. Exits with 0 if all were assessed, 1 if some were not, and 2 for a usage or output error."""
    if report is None and (resume or tables_only):
        raise typer.BadParameter("it requires --report DIR.", param_hint="--resume" if resume else "--tables-only")
    from .startup import prepare_detection

    with _exit_on_user_error():
        model = prepare_detection(model_file, device)
        from .batch.command import run_detect_command
        from .batch.options import BatchOptions

        include_files = report is not None and not tables_only
        options = BatchOptions(model, device, threshold, identifiers, reviews, include_files)
        all_assessed = run_detect_command(
            paths,
            options,
            picture_window=picture_window,
            as_json=as_json,
            report_directory=report,
            resume=resume,
            job_count=jobs,
        )
    raise typer.Exit(0 if all_assessed else 1)


@app.command()
def train(
    data_paths: Annotated[
        list[Path],
        typer.Argument(metavar="DATA...", help="RSNA, CQ500 or CT-ICH directories, reviews, or label tables."),
    ],
    output_path: Annotated[Path, typer.Option("--out", help="The new model file.")],
    recipe: Annotated[str, typer.Option(help=f"One of {', '.join(RECIPE_DESCRIPTIONS)}.")] = "adapt",
    picture_window: PictureWindow = None,
    model_file: Annotated[Path | None, typer.Option("--model", help="The model to adapt, and to compare with.")] = None,
    settings: Settings = None,
    work_directory: Annotated[
        Path | None, typer.Option("--work", file_okay=False, help="Keep the cache and checkpoints in this directory.")
    ] = None,
    device: Device = "auto",
    process_count: Processes = 1,
    machine_count: Machines = 1,
    seed: Seed = 0,
) -> None:
    """Train a model. After an interruption, the same command resumes from its last checkpoint."""
    from napari_dgpmil_training.monitor import exit_with_parent

    exit_with_parent()
    from napari_dgpmil_training.recipes.configs import parse_settings
    from napari_dgpmil_training.recipes.train import train
    from napari_dgpmil_training.recipes.work_directory import use_work_directory
    from napari_dgpmil_training.run_config import RunConfig

    from .inference import select_device

    with _exit_on_user_error(), use_work_directory(work_directory, output_path) as directory:
        run = RunConfig(directory, select_device(device), process_count, machine_count, seed)
        train(data_paths, output_path, recipe, parse_settings(settings or ()), run, picture_window, model_file)


@app.command()
def evaluate(
    data_path: Annotated[
        Path, typer.Argument(metavar="DATA", help="A label table, reviews, or an RSNA, CQ500 or CT-ICH directory.")
    ],
    output_directory: Annotated[Path, typer.Option("--out", file_okay=False, help="The directory for the report.")],
    model_file: ModelFile = None,
    picture_window: PictureWindow = None,
    device: Device = "auto",
    threshold: Threshold = None,
    prevalence: Annotated[
        float | None, typer.Option(help="The fraction of positive scans for PPV and NPV; the data's by default.")
    ] = None,
    group_columns: Annotated[
        list[str] | None, typer.Option("--by", metavar="COLUMN", help="Add results by this column of the label table.")
    ] = None,
    baseline_file: Annotated[
        str | None, typer.Option("--compare", metavar="FILE|bundled", help="A second model, for paired tests.")
    ] = None,
    split: Annotated[
        Literal["train", "validation", "test"] | None, typer.Option(help="Only the rows with this value in split.")
    ] = None,
) -> None:
    """Evaluate a model on labelled data."""
    from napari_dgpmil_training.evaluation.report import evaluate

    from .models import load_model

    with _exit_on_user_error():
        evaluate(
            data_path,
            output_directory,
            load_model(model_file),
            device,
            picture_window,
            threshold=threshold,
            prevalence=prevalence,
            group_columns=group_columns or (),
            baseline=load_model(None if baseline_file == "bundled" else baseline_file) if baseline_file else None,
            split=split,
        )


@app.command()
def reproduce(
    experiment: Annotated[
        Literal["lopez-perez", "teneggi", "features", "ablations", "mnist", "delong"],
        typer.Argument(help="A whole paper, or one of its parts."),
    ],
    data_paths: Annotated[
        list[Path], typer.Argument(metavar="DATA...", exists=True, help="Training data first, then any test sets.")
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", file_okay=False, help="The directory for models and tables.")
    ],
    picture_window: PictureWindow = None,
    settings: Settings = None,
    device: Device = "auto",
    process_count: Processes = 1,
    machine_count: Machines = 1,
    seed: Seed = 0,
) -> None:
    """Run a paper's experiment, and report its metrics beside the published ones."""
    from napari_dgpmil_training.papers.reproduce import reproduce
    from napari_dgpmil_training.run_config import RunConfig

    from .inference import select_device

    with _exit_on_user_error():
        run = RunConfig(output_directory / "work", select_device(device), process_count, machine_count, seed)
        reproduce(experiment, data_paths, output_directory, settings or (), run, picture_window)
