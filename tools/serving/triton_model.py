"""Every Triton repository that specc has written imports this name from this module."""

from specc.tools.serving.triton.model import TritonPythonModel as TritonPythonModel
