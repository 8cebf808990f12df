"""The `boxforge` process."""

import gc

from boxforge.stopping import stoppable


def main() -> None:
    gc.set_threshold(20_000)  # at the default, importing torch sets off many full collections
    with stoppable():
        from boxforge import cli

        cli.main()


if __name__ == "__main__":
    main()
