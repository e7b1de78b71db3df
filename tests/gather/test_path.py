"""How much of the package a reader has to follow to see one batch made."""

import gc
import os
import sys

import pytest

import jaxstream as js

PACKAGE = os.path.dirname(js.__file__)


@pytest.mark.usefixtures("either_gather")
@pytest.mark.parametrize("eos_id", [None, 0], ids=["indexed", "delimited"])
def test_the_first_batch_of_local_windows_enters_at_most_24_files(tmp_path, eos_id):
    js.write_tokens(tmp_path, [[*range(1, 200), 0]] * 300, eos_id=eos_id)
    batches = js.windows(js.open_tokens(tmp_path), 64).shuffle(0).repeat().batch(8)
    entered = set()
    with js.Loader(batches, prefetch=0) as loader:
        gc.disable()  # A collection would run the finalizers of earlier tests' loaders.
        sys.setprofile(lambda frame, event, _: entered.add(frame.f_code.co_filename) if event == "call" else None)
        try:
            next(loader)
        finally:
            sys.setprofile(None)
            gc.enable()
    files = sorted(os.path.relpath(name, PACKAGE) for name in entered if name.startswith(PACKAGE))
    assert "layouts/windows.py" in files and len(files) <= 24, files
