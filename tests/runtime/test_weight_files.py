"""Reading tensors from pickle files."""

from types import SimpleNamespace

import pytest
import torch

from asr_ft.errors import UserError
from asr_ft.runtime.weight_files import load_state_dict


def test_load_state_dict_rejects_a_pickle_with_other_objects(tmp_path):
    torch.save({"weight": SimpleNamespace()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="contains objects other than tensors"):
        load_state_dict(tmp_path / "pytorch_model.bin")
