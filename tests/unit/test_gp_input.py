import torch
from hypothesis import given
from hypothesis import strategies as st

from napari_dgpmil.models.nn.gp_input import GPInputTransform


@given(st.lists(st.floats(-12, 12), min_size=1, max_size=30))
def test_neighbors_lower_a_logit_by_less_than_two_and_never_raise_the_maximum(values):
    logits, zeros = torch.tensor(values)[:, None], torch.zeros(len(values), 1)
    inputs = GPInputTransform(1, 1)(zeros, logits, 5.0 * torch.arange(len(values)))
    assert torch.equal(inputs[:, :1], logits)
    assert (inputs[:, 1:2] > logits - 2).all() and (inputs[:, 1] <= logits.max() + 1e-4).all()
