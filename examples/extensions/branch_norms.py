"""A norm after each branch as well as before it: `x + norm(attention(norm(x)))`, and the same for the MLP.

torchrun pretrain_gpt.py FLAGS --extension examples/extensions/branch_norms.py:EXTENSION
"""

from torch import nn

import megafp8


def block(site: megafp8.Site) -> list:
    def norm() -> nn.Module:
        module = nn.RMSNorm(site.hidden_size, eps=1e-5)
        # Every branch now has the size of its gain, so start them where their sum has unit size.
        nn.init.constant_(module.weight, (2 * site.num_layers) ** -0.5)
        return module

    return [site.attention(after=norm), site.mlp(after=norm)]


EXTENSION = megafp8.Extension(block=block)
