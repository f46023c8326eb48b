"""Interoperability with Flower, FederatedScope and ONNX."""
