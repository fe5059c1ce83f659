// The CPU's kernels, as XLA's foreign function interface sees them. cpu.py gives their shapes.

#include "attention.h"
#include "groups.h"

#define KERNEL(name, function, signature) \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, function, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>() signature)
using Any = ffi::AnyBuffer;
using Mask = ffi::Buffer<ffi::PRED>;

KERNEL(product, Product,
       .Arg<Any>().Arg<Any>().Ret<In>().Attr<bool>("left_down").Attr<bool>("right_down"));
KERNEL(few_rows, FewRows, .Arg<Any>().Arg<Any>().Ret<In>());
KERNEL(grouped_product, GroupedProduct,
       .Arg<Any>().Arg<Any>().Arg<IntIn>().Ret<In>().Attr<bool>("right_down"));
KERNEL(cross_entropy, CrossEntropy, .Arg<In>().Arg<IntIn>().Arg<In>().Ret<In>().Ret<In>());
KERNEL(attention, Attention,
       .Arg<In>().Arg<In>().Arg<In>().Arg<IntIn>().Ret<In>().Ret<In>()
       .Attr<Index>("before").Attr<Index>("after"));
KERNEL(attention_gradients, AttentionGradients,
       .Arg<In>().Arg<In>().Arg<In>().Arg<IntIn>().Arg<In>().Arg<In>().Arg<In>()
       .Ret<In>().Ret<In>().Ret<In>().Attr<Index>("before").Attr<Index>("after"));
KERNEL(cached_attention, CachedAttention,
       .Arg<In>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<IntIn>().Arg<Mask>()
       .Ret<In>().Ret<Any>().Ret<Any>());
