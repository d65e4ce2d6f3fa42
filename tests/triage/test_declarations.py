"""The frontend hands wrong layouts to the verifier, so that the importer can keep them. It must still refuse them."""

import pytest

from fuser import FusionDefinition, FusionError


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"contiguity": [True]}, "contiguity: expected 2 entries"),
        ({"stride_order": [0]}, "stride_order: expected a permutation"),
        ({"stride_order": [5, 5]}, "stride_order: expected a permutation"),
    ],
)
def test_a_wrong_layout_is_refused_at_its_declaration(keywords, cause):
    with FusionDefinition() as fd, pytest.raises(FusionError, match=f"define_tensor: {cause}"):
        fd.define_tensor([2, 3], **keywords)
