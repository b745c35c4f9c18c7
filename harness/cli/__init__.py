"""The command line: parsing and printing alone."""


def main() -> None:
    from harness.cli import app  # A bundle holds this package, and has no typer.

    app.main()
