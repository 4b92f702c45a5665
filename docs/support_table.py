"""Prints the support table of formats.md, from the kernels' own answers. It needs no GPU."""

from narrowgauge import _core, _options

MODEL = "llama-3.1-8b"
ROWS = (1, 512)
CARDS = ("h100", "a100")


def kernels(scheme: str, card: str | None) -> str:
    """Those that the model's first projection gets on a card, or else on the CPU."""
    options = _options.LoadOptions(device="cuda" if card else "cpu", scheme=scheme).native()
    model = _core.describe_random_model(MODEL, options)
    hardware = _core.Hardware.named(card) if card else _core.Hardware.of(model.device)
    names = (model.projections[0].explain(rows, hardware).kernel for rows in ROWS)
    return ", ".join(f"`{name}`" for name in names)


def main() -> None:
    print(f"| Scheme | CPU | {' | '.join(card.upper() for card in CARDS)} |")
    print("|---" * (2 + len(CARDS)) + "|")
    for scheme in _core.Scheme.names():
        cells = (kernels(scheme, card) for card in (None, *CARDS))
        print(f"| `{scheme}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
