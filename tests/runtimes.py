"""Each export route, as a function that runs the result on inputs named in0, in1 and so on."""

import tensorflow as tf


def named(arrays):
    return {f"in{index}": array for index, array in enumerate(arrays)}


def saved_model(model, folder):
    model.export(folder, verbose=False)
    loaded = tf.saved_model.load(folder)
    return lambda *arrays: loaded.signatures["serving_default"](**named(map(tf.constant, arrays)))


def onnx(model, folder):
    import onnxruntime

    model.export(folder / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return lambda *arrays: session.run(None, named(arrays))


def interpreted(content):
    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(model_content=content).get_signature_runner()
    return lambda *arrays: run(**named(arrays))


def litert(model, folder):
    path, built_in = str(folder / "model.tflite"), [tf.lite.OpsSet.TFLITE_BUILTINS]
    model.export(path, format="litert", verbose=False, target_spec={"supported_ops": built_in})
    return interpreted((folder / "model.tflite").read_bytes())


ROUTES = {"tensorflow": [saved_model, onnx, litert], "jax": [saved_model]}
