import re
import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_support_table_is_current(capsys):
    runpy.run_path(str(DOCS / "support_table.py"), run_name="__main__")
    assert f"\n\n{capsys.readouterr().out}\n" in (DOCS / "formats.md").read_text(encoding="utf-8")


def run_examples(page):
    """Gives the names that they define."""
    text, names = (DOCS / page).read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def test_the_examples_of_the_cache_run():
    assert run_examples("cache.md")["cache"].length(1) == 129


def test_the_examples_of_the_mixture_run():
    names = run_examples("moe.md")
    assert names["y"].shape == names["best_only"].shape == (2, 5, 256)


def test_the_examples_of_attention_run():
    names = run_examples("attention.md")
    assert names["next_tokens"].shape == (2, 256)
    assert names["new_text"].shape == (2, 7, 128)


def test_the_example_of_adapters_runs():
    assert run_examples("adapters.md")["y"].shape == (10, 768)
