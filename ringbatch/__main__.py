"""The `ringbatch` command's entry."""


def main() -> None:
    try:
        from ringbatch.cli import app  # This takes long enough for a Ctrl-C to land in it.
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    app.main()


if __name__ == "__main__":
    main()
