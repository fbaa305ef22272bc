# python -m qonnx_tools.run models/digits/passes.yaml
model: digits.onnx
calibration: calibration.npz
evaluation: evaluation.npz
target: cortex-m4
name: digits
output: build
passes: auto
