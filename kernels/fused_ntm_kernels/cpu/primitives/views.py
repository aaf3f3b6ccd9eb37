"""Strided views: an address, and the strides of all axes but the last, whose stride is 1.

Unlike an array, a view has no shape and no reference count, so indexing one costs a multiplication
and an addition. ``view[i]`` indexes the first axis, and ``view + k`` offsets the last by k. Under
``NUMBA_BOUNDSCHECK=1`` a view also holds its buffer's bounds, and every access is checked.
"""

import operator
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fused_ntm_kernels.cpu.runtime.system import CHECKS_BOUNDS

View1D = Annotated[Any, 1]
View2D = Annotated[Any, 2]
View3D = Annotated[Any, 3]

INT64 = ir.IntType(64)
NUM_BOUND_FIELDS = 2 if CHECKS_BOUNDS else 0


class View(types.Type):
    """An array of int64 fields: the address, the strides in elements, and with bounds checks the bounds."""

    def __init__(self, element_type: Any, rank: int) -> None:
        self.element_type, self.rank = element_type, rank
        self.num_fields = rank + NUM_BOUND_FIELDS
        super().__init__(f"view{rank}_{element_type}")


@register_model(View)
class _ViewModel(models.PrimitiveModel):
    def __init__(self, manager: Any, view: View) -> None:
        super().__init__(manager, view, ir.ArrayType(INT64, view.num_fields))


class ViewProxy:
    """The LLVM values of a view during lowering. ``value`` is the view's array, or a list of its fields."""

    def __init__(self, context: Any, builder: Any, view: View, value: Any) -> None:
        self.context, self.builder, self.view = context, builder, view
        self.fields = value if isinstance(value, list) else cgutils.unpack_tuple(builder, value)
        self.item_size = view.element_type.bitwidth // 8

    def pack_fields(self) -> Any:
        return cgutils.pack_array(self.builder, self.fields)

    def get_address(self, offset: Any) -> Any:
        return self.builder.add(self.fields[0], self.builder.mul(offset, INT64(self.item_size)))

    def __add__(self, offset: Any) -> "ViewProxy":
        return ViewProxy(self.context, self.builder, self.view, [self.get_address(offset), *self.fields[1:]])

    def __getitem__(self, index: Any) -> "ViewProxy":
        fields = [self.get_address(self.builder.mul(index, self.fields[1])), *self.fields[2:]]
        return ViewProxy(self.context, self.builder, View(self.view.element_type, self.view.rank - 1), fields)

    def get_pointer(self, offset: Any, numel: Any, pointee: Any) -> Any:
        """For an access to ``numel`` elements from ``offset`` on."""
        builder = self.builder
        if CHECKS_BOUNDS:
            low, high = self.fields[-2:]
            is_outside = builder.or_(
                builder.icmp_signed("<", self.get_address(offset), low),
                builder.icmp_signed(">", self.get_address(builder.add(offset, numel)), high),
            )
            is_nonempty = builder.icmp_signed(">", numel, INT64(0))
            with cgutils.if_unlikely(builder, builder.and_(is_outside, is_nonempty)):
                self.context.call_conv.return_user_exc(builder, IndexError, ("out-of-bounds access",))
        element_type = self.context.get_value_type(self.view.element_type)
        base = builder.inttoptr(self.fields[0], element_type.as_pointer())
        return builder.bitcast(builder.gep(base, [offset]), pointee.as_pointer())

    def get_scalar_pointer(self, offset: Any) -> Any:
        return self.get_pointer(offset, INT64(1), self.context.get_value_type(self.view.element_type))


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    def typer(view: Any, index: Any) -> Any:
        if isinstance(view, View) and isinstance(index, types.Integer):
            return view.element_type if view.rank == 1 else View(view.element_type, view.rank - 1)
        return None

    return typer


@lower_builtin(operator.getitem, View, types.Integer)
def _lower_getitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    proxy = ViewProxy(context, builder, signature.args[0], args[0])
    if proxy.view.rank == 1:
        return builder.load(proxy.get_scalar_pointer(args[1]))
    return proxy[args[1]].pack_fields()


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    def typer(view: Any, index: Any, value: Any) -> Any:
        return types.none if isinstance(view, View) and view.rank == 1 else None

    return typer


@lower_builtin(operator.setitem, View, types.Integer, types.Number)
def _lower_setitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    view, _, value_type = signature.args
    value = context.cast(builder, args[2], value_type, view.element_type)
    builder.store(value, ViewProxy(context, builder, view, args[0]).get_scalar_pointer(args[1]))
    return context.get_dummy_value()


@type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    def typer(view: Any, offset: Any) -> Any:
        return view if isinstance(view, View) and isinstance(offset, types.Integer) else None

    return typer


@lower_builtin(operator.add, View, types.Integer)
def _lower_offset(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return (ViewProxy(context, builder, signature.args[0], args[0]) + args[1]).pack_fields()


@intrinsic
def is_present(typingctx: Any, view: Any) -> Any:
    """False for a null view, which is what an argument of None becomes, and for its items."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.icmp_signed("!=", builder.extract_value(args[0], 0), INT64(0))

    return types.boolean(view), codegen


@intrinsic
def make_null_view(typingctx: Any, template: Any) -> Any:
    """A null view with the type of ``template``."""
    return template(template), lambda context, builder, signature, args: args[0].type(None)


@intrinsic
def get_stride(typingctx: Any, view: Any) -> Any:
    """The stride of the first axis."""
    return types.int64(view), lambda context, builder, signature, args: builder.extract_value(args[0], 1)


@intrinsic
def add_leading_axis(typingctx: Any, view: Any, stride: Any) -> Any:
    """``view`` as item 0 of a new first axis with this ``stride``."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, *other_fields = cgutils.unpack_tuple(builder, args[0])
        return cgutils.pack_array(builder, [address, args[1], *other_fields])

    return View(view.element_type, view.rank + 1)(view, types.int64), codegen


@intrinsic
def slice_rows(typingctx: Any, view: Any, begin: Any) -> Any:
    """``view[begin:]``"""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        proxy = ViewProxy(context, builder, view, args[0])
        return (proxy + builder.mul(args[1], proxy.fields[1])).pack_fields()

    return view(view, types.int64), codegen


@intrinsic
def subsample_rows(typingctx: Any, view: Any, step: Any) -> Any:
    """``view[::step]``"""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.insert_value(args[0], builder.mul(builder.extract_value(args[0], 1), args[1]), 1)

    return view(view, types.int64), codegen


@intrinsic
def select_column(typingctx: Any, view: Any, index: Any) -> Any:
    """``view[:, index]`` of a `View3D`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        proxy = ViewProxy(context, builder, view, args[0])
        fields = (proxy + builder.mul(args[1], proxy.fields[2])).fields
        return cgutils.pack_array(builder, fields[:2] + fields[3:])

    return View(view.element_type, 2)(view, types.int64), codegen
