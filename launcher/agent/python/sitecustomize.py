"""idistrun's way into a Python worker, through PYTHONPATH. It leaves sys.path, the environment and sys.modules as
they would be without it, and then runs the sitecustomize that it stood in front of.

Every Python that a worker starts reads this, so it keeps to what Python 2 can parse.
"""

import os
import sys

archive = os.path.dirname(__file__)
read = globals()["__loader__"].get_data
address, earlier_path, wrapper = read(archive + "/settings").decode().split("\n")

if archive in sys.path:
    place = sys.path.index(archive)
    del sys.path[place]
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if archive in entries and (earlier_path == "set" or wrapper == "guards" or entries == [archive]):
        entries.remove(archive)
    elif archive in entries:
        # A wrapper's PYTHONPATH=$PYTHONPATH:more would have had an empty entry here, which is the working folder.
        entries[entries.index(archive)] = ""
        if os.getcwd() not in sys.path:
            sys.path.insert(place, os.getcwd())
    os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    if not entries and earlier_path == "unset":
        del os.environ["PYTHONPATH"]

if sys.hexversion >= 0x03080000:
    hook = dict(globals(), __name__="idistrun_hook")
    exec(compile(read(archive + "/hook.py"), "<idistrun>", "exec"), hook)
    hook["attach"](address, int(archive.split("/")[2]), read(archive + "/witness.py"))

sys.path_importer_cache.pop(archive, None)
getattr(sys.modules.get("zipimport"), "_zip_directory_cache", {}).pop(archive, None)

# If there is no other, the error is the one that `site` expects. Python 2 empties a module that nothing refers to.
this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
