from importlib.util import find_spec

collect_ignore = [] if find_spec("ray") else ["test_nodes.py", "test_stage.py"]
