"""One diagram for each stage of the pipeline, in the visual language of `views/drawing.py`.

graphs.py and fusion.py draw through dataflow.py, which folds large graphs with outline.py.
"""

from minidynamo.views.diagrams.bytecode import draw_bytecode
from minidynamo.views.diagrams.frames import draw_frames
from minidynamo.views.diagrams.fusion import draw_fusion
from minidynamo.views.diagrams.graphs import draw_aten, draw_graphs, draw_joint
from minidynamo.views.diagrams.guards import draw_guards
from minidynamo.views.diagrams.loops import draw_loops
from minidynamo.views.diagrams.rewritten import draw_rewritten

DIAGRAMS = {
    "bytecode": draw_bytecode,
    "frames": draw_frames,
    "rewritten": draw_rewritten,
    "graph": draw_graphs,
    "guards": draw_guards,
    "aten": draw_aten,
    "joint": draw_joint,
    "fusion": draw_fusion,
    "loops": draw_loops,
}
