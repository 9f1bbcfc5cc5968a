import json

from napari_dgpmil import detect, find_scans
from napari_dgpmil.batch import BatchOptions, assess_worklist, list_scans


def test_the_worklist_the_cli_and_python_give_the_same_results(data_directory, model, dgpmil):
    heads = data_directory / "heads"
    results = [detect(reference.load(), model) for reference in find_scans(heads)]
    expected = [(result.verdict, result.probability, result.volume_ml) for result in results]
    records = map(json.loads, dgpmil("detect", heads, "--json").stdout.splitlines())
    entries = assess_worklist(list_scans([heads]), BatchOptions(model))
    assert len(expected) == 4
    assert [(record["verdict"], record["probability"], record["volume_ml"]) for record in records] == expected
    assert [(entry.verdict, entry.probability, entry.volume_ml) for entry in entries] == expected
