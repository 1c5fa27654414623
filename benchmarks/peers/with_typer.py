"""The least that a Typer program can do: the yardstick for start-up."""

import typer


def main():
    print("a line")


if __name__ == "__main__":
    typer.run(main)
