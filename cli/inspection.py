"""`sentmill neighbors` and `sentmill compare`: model queries that run without a job."""

import click

from sentmill import compare_texts, find_neighbors
from sentmill.cli import options
from sentmill.cli.printing import print_json, print_table
from sentmill.formatting import sanitize_text


@click.command()
@click.argument("model")
@click.argument("word")
@click.option("--top-k", type=click.IntRange(1), default=10, metavar="N", help="Number of tokens to list. Default: 10.")
@options.as_json
def neighbors(model: str, word: str, top_k: int, as_json: bool) -> None:
    """List the tokens whose vectors are nearest to a word's, by cosine."""
    result = find_neighbors(model, word, top_k=top_k)
    if as_json:
        print_json(result)
        return
    if len(result["pieces"]) > 1:
        click.echo(sanitize_text(f"{word} is read as {' '.join(result['pieces'])}; their mean is used."), err=True)
    print_table(
        ("TOKEN", "COSINE"), ((neighbor["token"], f"{neighbor['cosine']:.4f}") for neighbor in result["neighbors"])
    )


@click.command()
@click.argument("model")
@click.argument("texts", metavar="TEXT TEXT", nargs=2)
@click.option("--against", metavar="MODEL", help="Another model, such as the one before an edit.")
@options.as_json
def compare(model: str, texts: tuple[str, str], against: str | None, as_json: bool) -> None:
    """Show how a model tokenizes two texts, and their similarity."""
    comparison = compare_texts(model, *texts, against=against)
    if as_json:
        print_json(comparison)
        return
    variants = [comparison] if against is None else [comparison, comparison.pop("against")]
    names = dict.fromkeys(
        name for variant in variants for name in variant if name not in ("model", "tokens", "truncated")
    )
    rows = ([name, *(_format_value(variant.get(name, "")) for variant in variants)] for name in names)
    print_table(["", *(variant["model"] for variant in variants)], rows)
    for variant in variants:
        suffix = ", truncated to its maximum length" if variant["truncated"] else ""
        click.echo(sanitize_text(f"\n{variant['model']} reads{suffix}:"))
        for tokens in variant["tokens"]:
            click.echo(sanitize_text(f"  {' '.join(tokens)}"))


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_value, value))
    return f"{value:.4f}" if isinstance(value, float) else str(value)
