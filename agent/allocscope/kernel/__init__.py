"""The only ctypes: BPF objects, maps, links and iterators, and which hooks this kernel allows."""
