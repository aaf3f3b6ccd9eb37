import pytest
import torch


@pytest.fixture
def dynamo_with_rnn():
    """Resets torch.compile, and lets it trace recurrent layers."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        yield
