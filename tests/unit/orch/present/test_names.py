import pytest

from orch.present.names import short_names

COPY = (
    "void at::native::vectorized_elementwise_kernel<8, at::native::copy_kernel_cuda(at::Tensor&)"
    "::{{lambda()#{}}}::operator()() const::{{lambda(float)#1}}, std::array<char*, 2ul> >(int)"
)


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (COPY.format(3), "vectorized_elementwise_kernel<8, copy_kernel_cuda>"),
        ("void pad<float, (DataType)0>(int, float const*)", "pad<float, (DataType)0>"),
        ("void at::native::apply<Mul<float>(at::Tensor&, at::nat", "apply<Mul<float>...>"),
        ("Memcpy HtoD (Pinned -> Device)", "Memcpy HtoD (Pinned -> Device)"),
        ("aten::mm", "aten::mm"),
    ],
)
def test_a_name_keeps_what_it_does(name, short):
    assert short_names([name]) == {name: short}


def test_names_that_differ_still_do():
    assert len(set(short_names([COPY.format(3), COPY.format(7)]).values())) == 2
