from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and imports that are only for types, count too."""
    graph = grimp.build_graph("serviced_sched", "serviced_strategies", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "serviced_sched.cli.offline" in imports["serviced_sched.cli.target"]

    order = list(TopologicalSorter(imports).static_order())  # The error names any circle.

    assert len(order) == len(imports)
