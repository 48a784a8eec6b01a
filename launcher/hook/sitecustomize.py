"""idistrun's way into a Python worker, through PYTHONPATH. It leaves sys.path, the environment and sys.modules as
they would be without it, and then runs the sitecustomize that it stood in front of. Under --preload, it
is also where the fork server does its work.

Every Python that a worker starts reads this, so it keeps to what Python 2 can parse.
"""

import os
import sys

archive = os.path.dirname(__file__)
read = globals()["__loader__"].get_data
address, earlier_path, wrapper, serves, post_mortem, hook_modules = read(archive + "/settings").decode().split("\n")
agent = int(archive.split("/")[2])

if serves:
    known = set(sys.modules)
    try:
        server = __import__("fork_server")
    except BaseException as error:
        # To go on would be to run the script.
        os.write(3, ("Nthe fork server cannot start: " + repr(error)).encode())
        os._exit(0)
    preload = os.fsdecode(read(archive + "/preload"))
    for name in set(sys.modules) - known:
        del sys.modules[name]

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

inspects = address and sys.hexversion >= 0x03080000
if inspects:
    hook = dict(globals(), __name__="idistrun_hook")
    exec(compile(read(archive + "/hook.py"), "<idistrun>", "exec"), hook)
    modules = hook["Modules"]({name: read(archive + "/" + name) for name in hook_modules.split()})
    if serves:
        for name in modules.sources:
            modules.compile(name)
    else:
        hook["attach"](address, agent, modules, bool(post_mortem))

sys.path_importer_cache.pop(archive, None)
getattr(sys.modules.get("zipimport"), "_zip_directory_cache", {}).pop(archive, None)

# Python 2 empties a module that nothing refers to.
this_module = sys.modules.pop("sitecustomize")
if serves:
    server.serve(preload, agent)
    if inspects:
        hook["attach"](address, agent, modules, bool(post_mortem))
try:
    __import__("sitecustomize")
except BaseException:
    # If there is no other, the error is the one that `site` expects. Before 3.10, zipimport needs an entry to remove.
    sys.modules["sitecustomize"] = this_module
    raise
