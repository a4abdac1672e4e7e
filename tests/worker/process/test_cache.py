import os
import shutil

from graphmill_models.tensors import digest
from graphmill_worker.process.cache import BlobCache


def store(cache, number, size=1000):
    data = bytearray([number]) * size
    cache.put("acme", digest(data), data)
    return digest(data)


def used(folder):
    return sum(path.stat().st_size for path in (folder / "blobs").iterdir())


def test_processes_that_share_a_folder_share_its_limit(tmp_path):
    caches = [BlobCache(tmp_path, 10_000), BlobCache(tmp_path, 10_000)]
    for number in range(50):
        newest = store(caches[number % 2], number, 500 + 37 * number)
        assert used(tmp_path) <= 10_000
        assert caches[0].get("acme", newest)


def test_least_recently_used_blob_goes_first(tmp_path):
    cache = BlobCache(tmp_path, 3500)
    digests = [store(cache, number) for number in range(3)]
    for age, each in enumerate(digests):
        os.utime(cache.path("acme", each), (age, age))
    cache.get("acme", digests[0])
    store(cache, 3)
    assert [bool(cache.get("acme", each)) for each in digests] == [True, False, True]


def test_blob_larger_than_the_cache_evicts_nothing(tmp_path):
    cache = BlobCache(tmp_path, 2000)
    small, large = store(cache, 1), store(cache, 2, 2001)
    assert cache.get("acme", small)
    assert cache.get("acme", large) is None


def test_lower_limit_applies_at_the_next_start(tmp_path):
    cache = BlobCache(tmp_path, 10_000)
    for number in range(8):
        store(cache, number)
    BlobCache(tmp_path, 2000)
    assert used(tmp_path) == 2000


def test_damaged_file_and_another_tenants_blob_are_misses(tmp_path):
    cache = BlobCache(tmp_path, 10_000)
    stored = store(cache, 1)
    assert cache.get("other", stored) is None
    cache.path("acme", stored).write_bytes(bytes(1000))
    assert cache.get("acme", stored) is None
    assert used(tmp_path) == 0


def test_cache_may_be_deleted_under_a_running_worker(tmp_path):
    cache = BlobCache(tmp_path / "cache", 10_000)
    shutil.rmtree(tmp_path / "cache")
    assert cache.get("acme", store(cache, 1)) == bytes([1]) * 1000
