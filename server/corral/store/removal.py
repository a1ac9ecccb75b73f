"""Taking a model out of the store, with only the files that corral made or downloaded."""

import shutil
from pathlib import Path

from huggingface_hub import CacheNotFound, scan_cache_dir

from corral.errors import ModelError
from corral.store.locking import lock_entry
from corral.store.names import stored_models, unregister


def remove(folder: Path, home: Path) -> int:
    """Delete the entry in `folder`, and return the bytes that were freed."""
    models = {each.folder: each for each in stored_models(home)}
    if not (model := models.pop(folder, None)):
        raise ModelError(f"{folder} holds no model of the store.")
    with lock_entry(folder, home):
        unregister(folder, home)
        needed = {path for each in models.values() for path in each.files}
        freed = _delete_downloads(set(model.downloads) - needed)
        freed += sum(path.lstat().st_size for path in folder.rglob("*.gguf"))
        shutil.rmtree(folder)
    return freed


def _delete_downloads(paths: set[Path]) -> int:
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
