"""Names addresses with BCC's symbol cache. symbols.py runs this file with the distribution's Python.

Only that Python can import the distribution's BCC, and it may be as old as 3.9. A line of input is
[cache, pid, addresses] in JSON, and its answer a [function, file] for each address, null where unknown.
With null for the addresses, the cache is freed.
"""

import json
import sys


def main() -> None:
    from bcc import SymbolCache
    from bcc.libbcc import lib

    caches: dict[str, SymbolCache] = {}
    print(json.dumps([]), flush=True)
    for line in sys.stdin:
        cache, pid, addresses = json.loads(line)
        if addresses is None:
            lib.bcc_free_symcache(caches.pop(cache).cache, pid)
        elif cache not in caches:
            caches[cache] = SymbolCache(pid)
        found = [caches[cache].resolve(address, True)[::2] for address in addresses or ()]
        print(
            json.dumps([[part and part.decode(errors="replace") for part in pair] for pair in found]),
            flush=True,
        )


if __name__ == "__main__":
    main()
