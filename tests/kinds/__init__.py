"""One definition of every kind of rows and batches. The contract and golden tests run over all of them.

Each module here registers its own with `@kind`, and has its digests in a file tests/golden/order*.json.
"""

import importlib
import pkgutil

KINDS = {}


def kind(build):
    KINDS[build.__name__] = build
    return build


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
