"""How corral runs ONNX Runtime."""

import onnxruntime

CPU = ["CPUExecutionProvider"]


def session_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Idle threads would spin on through another model's turn at the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
