"""Independent checks of DICOM exports: dciodvfy, a real Orthanc, and a SEG decoder."""

import json
import shutil
import subprocess

import numpy as np
import pytest

ORTHANC = shutil.which("Orthanc") or shutil.which("Orthanc", path="/usr/sbin")
requires_orthanc = pytest.mark.skipif(not ORTHANC, reason="needs Orthanc")
requires_dciodvfy = pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dciodvfy")

ORTHANC_SCRIPT = """
function Initialize()
  local request = ParseJson(io.open('request.json'):read('*a'))
  local uploads, responses = {}, {}
  for _, path in ipairs(request.files) do
    table.insert(uploads, RestApiPost('/instances', io.open(path, 'rb'):read('*a')) or 'null')
  end
  for _, uri in ipairs(request.uris) do
    table.insert(responses, RestApiGet(uri) or 'null')
  end
  local file = io.open('response.json', 'w')
  file:write('[[' .. table.concat(uploads, ',') .. '],[' .. table.concat(responses, ',') .. ']]')
  file:close()
  RestApiPost('/tools/shutdown', '')
end
"""


def query_orthanc(paths, uris, work_directory):
    """Store the files `paths` in a new Orthanc, then GET `uris`. Return the upload and the GET responses.

    Orthanc 1.10 cannot bind to the loopback interface alone, so it opens no port: a Lua script calls its REST API.
    """
    work_directory.mkdir()
    config = {
        "HttpServerEnabled": False,
        "DicomServerEnabled": False,
        "StorageDirectory": "storage",
        "LuaScripts": ["script.lua"],
        "DefaultEncoding": "Utf8",
    }
    (work_directory / "config.json").write_text(json.dumps(config))
    (work_directory / "script.lua").write_text(ORTHANC_SCRIPT)
    (work_directory / "request.json").write_text(json.dumps({"files": list(map(str, paths)), "uris": uris}))
    subprocess.run([ORTHANC, "config.json"], cwd=work_directory, check=True, capture_output=True, timeout=120)
    return json.loads((work_directory / "response.json").read_bytes())


def assert_conformant(path, iod_name):
    output = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr
    assert iod_name in output.splitlines() and "Error" not in output, output


def compute_segment_centroids(segmentation):
    """Return the LPS centroid and the voxel count of each segment, from the SEG dataset's own geometry."""
    shared = segmentation.SharedFunctionalGroupsSequence[0]
    axes = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))[::-1]
    steps_mm = axes * np.array(shared.PixelMeasuresSequence[0].PixelSpacing)[:, None]
    frames, positions = segmentation.pixel_array.reshape(-1, segmentation.Rows, segmentation.Columns), {}
    for groups, pixels in zip(segmentation.PerFrameFunctionalGroupsSequence, frames, strict=True):
        number = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        origin_mm = groups.PlanePositionSequence[0].ImagePositionPatient
        positions.setdefault(number, []).extend(np.argwhere(pixels) @ steps_mm + origin_mm)
    return {number: (np.mean(points, axis=0), len(points)) for number, points in positions.items()}


def find_values(dataset, keyword):
    """Return the values of `keyword` at any depth of `dataset`."""
    return [element.value for element in dataset.iterall() if element.keyword == keyword]
