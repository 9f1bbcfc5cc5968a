"""`python -m napari_dgpmil` is the `dgpmil` command."""

from napari_dgpmil.cli import app

if __name__ == "__main__":
    app(prog_name="dgpmil")
