"""Who holds which page of the KV cache, and which full pages can be found by their content."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from tokenmill.core.jobs import ExtraKey

PageKey = tuple[int, bytes]  # a cache group, and the hash of the tokens up to the page's end


def root_hash(cache_salt: str) -> bytes:
    """Precedes a first page. By another function, so that no salt can pose as a page."""
    return hashlib.blake2s(cache_salt.encode(errors="surrogatepass")).digest()


def chain_hash(previous_hash: bytes, page_tokens: bytes, keys: Iterable[ExtraKey] = ()) -> bytes:
    """Names a page by all the tokens up to its end. A collision would leak another's text."""
    extra = b"".join(b"%d %d %b" % (key.position, len(key.digest), key.digest) for key in keys)
    return hashlib.sha256(previous_hash + page_tokens + extra).digest()


class PagePool:
    """Hands out freed pages first, then untouched ones, and only then evicts cached ones.

    So resident memory grows only by what is in use or worth keeping.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.ref_counts: list[int] = []  # of the pages touched so far
        self.published: dict[PageKey, int] = {}
        self._free: list[int] = []
        self._idle_cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._key_by_page: dict[int, PageKey] = {}

    @property
    def num_available(self) -> int:
        num_untouched = self.num_pages - len(self.ref_counts)
        return len(self._free) + num_untouched + len(self._idle_cached)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif len(self.ref_counts) < self.num_pages:
            page = len(self.ref_counts)
            self.ref_counts.append(0)
        else:
            page, _ = self._idle_cached.popitem(last=False)
            del self.published[self._key_by_page.pop(page)]
        self.ref_counts[page] = 1
        return page

    def count_idle(self, pages: Iterable[int]) -> int:
        """How many of `pages` would stop being available if they were shared."""
        return sum(self.ref_counts[page] == 0 for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle_cached.pop(page, None)
            self.ref_counts[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: it is of no use without those before it, so it should be evicted first.
        for page in reversed(pages):
            self.ref_counts[page] -= 1
            if self.ref_counts[page] > 0:
                continue
            if page in self._key_by_page:
                self._idle_cached[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, key: PageKey) -> None:
        """Offers a full, computed page to later sequences."""
        if key not in self.published:
            self.published[key] = page
            self._key_by_page[page] = key

    def forget(self, keys: Iterable[PageKey]) -> None:
        """Withdraws pages that nobody will want, so that they are reused before any other."""
        for key in keys:
            if (page := self.published.pop(key, None)) is not None:
                del self._key_by_page[page]
                if not self.ref_counts[page]:
                    del self._idle_cached[page]
                    self._free.append(page)
