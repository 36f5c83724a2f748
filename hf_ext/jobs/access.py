"""What an input may make a job open. Its rows and its links may have been written by anyone."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Access:
    """What the user allows, besides the input's own folder. It changes no answer, so it is no part of a job."""

    folders: tuple[Path, ...] = ()
    urls: bool = False
    any_folder: bool = False

    def allows(self, path: Path | str, home: Path) -> bool:
        """Whether `path`, once its links are followed, lies in the input's folder `home` or in an allowed one."""
        real = Path(os.path.realpath(path))
        return self.any_folder or any(real.is_relative_to(folder.resolve()) for folder in (home, *self.folders))


class MayPassLater(ValueError):
    """A row's failure whose cause lies outside the input. Resuming the job tries that row again."""
