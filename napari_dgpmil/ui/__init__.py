"""The reader, the widget and their parts: the only code that uses napari or Qt."""
