"""`python -m hf_ext`."""

from hf_ext.cli import main

if __name__ == "__main__":
    main()
