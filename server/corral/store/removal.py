"""Taking a model out of the store, with only the files that corral made or downloaded."""

import shutil
from pathlib import Path

from huggingface_hub import CacheNotFound, scan_cache_dir

from corral.errors import ModelError
from corral.store.locking import lock_entry
from corral.store.names import stored_models, unregister


def remove(folder: Path, home: Path) -> int:
    """Delete the entry in `folder`, and return the bytes that were freed."""
    if not any(each.folder == folder for each in stored_models(home)):
        raise ModelError(f"{folder} holds no model of the store.")
    with lock_entry(folder, home):
        unregister(folder, home)
        freed = delete_downloads(_unshared_downloads(folder, home))
        freed += sum(path.lstat().st_size for path in folder.rglob("*.gguf"))
        shutil.rmtree(folder)
    return freed


def delete_superseded(folder: Path, commit: str, home: Path) -> None:
    """Delete an entry's downloads from other commits, and an import that it no longer uses."""
    in_use = {path for each in stored_models(home) for path in each.files}
    for path in set(folder.glob("*.gguf")) - in_use:
        path.unlink()
    delete_downloads(
        {path for path in _unshared_downloads(folder, home) if commit not in path.parts}
    )


def _unshared_downloads(folder: Path, home: Path) -> set[Path]:
    models = stored_models(home)
    own = {path for each in models if each.folder == folder for path in each.downloads}
    return own - {path for each in models if each.folder != folder for path in each.files}


def delete_downloads(paths: set[Path]) -> int:
    """The hub's library deletes them, since it knows which cached files share their contents."""
    if not paths:
        return 0
    try:
        cache = scan_cache_dir()
    except CacheNotFound:
        return 0
    real = {path.parent.resolve() / path.name for path in paths}  # The scan resolves folders.
    cached = (file for repo in cache.repos for each in repo.revisions for file in each.files)
    deletion = cache.delete_files(*(file for file in cached if file.file_path in real))
    deletion.execute()
    return deletion.expected_freed_size
