"""What the server of `tests.forks` does once, so that no process that it forks has to.

It must start no JAX backend and no thread, because neither survives a fork.
"""

import gc
import importlib
import os
import tempfile

import jaxstream as js

os.environ["JE_ARROW_MALLOC_CONF"] = "background_thread:false"  # Or importing pyarrow would start one.

gc.disable()
for _name in (
    *("flax.nnx", "optax", "orbax.checkpoint", "grain", "pyarrow.parquet", "fsspec.implementations.http", "s3fs"),
    *("obstore.store", "pandas", "pyarrow.compute", "jaxstream.loader.loader", "tests.forks"),
):
    importlib.import_module(_name)

with tempfile.TemporaryDirectory() as _folder:  # Numba loads the kernel, and most of itself, on the first call.
    js.windows(js.write_tokens(_folder, [range(9)]), 2).batch(2)[0]

gc.freeze()  # A collection in a child would otherwise copy every page of these modules.
gc.enable()
