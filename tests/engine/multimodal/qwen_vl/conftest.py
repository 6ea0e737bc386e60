from tests.support.qwen_vl import qwen_vl

__all__ = ["qwen_vl"]
