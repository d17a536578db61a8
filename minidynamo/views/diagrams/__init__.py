"""One diagram for each stage of the pipeline, in the visual language of `views/drawing.py`.

graphs.py and fusion.py draw through dataflow.py, which folds large graphs with outline.py.
"""

from minidynamo.views.diagrams import bytecode, frames, fusion, graphs, guards, loops, rewritten

DIAGRAMS = {
    "bytecode": bytecode.draw_bytecode,
    "frames": frames.draw_frames,
    "rewritten": rewritten.draw_rewritten,
    "graph": graphs.draw_graphs,
    "guards": guards.draw_guards,
    "aten": graphs.draw_aten,
    "joint": graphs.draw_joint,
    "fusion": fusion.draw_fusion,
    "loops": loops.draw_loops,
}
