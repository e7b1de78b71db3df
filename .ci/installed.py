"""Run outside the checkout, with no extras, on a corpus that the installed command made from this file."""

from pathlib import Path

import jaxstream as js

package = Path(js.__file__).parent
assert "site-packages" in package.parts and (package / "py.typed").exists()
corpus = js.open_tokens("corpus")
with js.Loader(js.windows(corpus, 16).shuffle(seed=0).batch(4)) as loader:
    assert sum(int(batch["weights"].sum()) for batch in loader) == Path(__file__).stat().st_size - 1
