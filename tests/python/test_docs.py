import re
import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_support_table_is_current(capsys):
    runpy.run_path(str(DOCS / "support_table.py"), run_name="__main__")
    assert f"\n\n{capsys.readouterr().out}\n" in (DOCS / "formats.md").read_text(encoding="utf-8")


def test_the_examples_of_the_cache_run():
    text = (DOCS / "cache.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert names["cache"].length(1) == 129
