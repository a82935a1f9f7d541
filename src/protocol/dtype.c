#include "protocol/dtype.h"

#include "base/error.h"
#include "base/util.h"

#include <string.h>

static const dtype dtypes[] = {
    {"BOOL", 8, 6, "?"},          {"U8", 8, 1, "B"},
    {"U16", 16, 1, "H"},          {"U32", 32, 1, "I"},
    {"U64", 64, 1, "Q"},          {"I8", 8, 0, "b"},
    {"I16", 16, 0, "h"},          {"I32", 32, 0, "i"},
    {"I64", 64, 0, "q"},          {"F16", 16, 2, "e"},
    {"F32", 32, 2, "f"},          {"F64", 64, 2, "d"},
    {"BF16", 16, 4, "2s"},        {"C64", 64, 5, "Zf"},
    {"C128", 128, 5, "Zd"},       {"F8_E4M3", 8, 10, "1s"},
    {"F8_E4M3FNUZ", 8, 11, "1s"}, {"F8_E5M2", 8, 12, "1s"},
    {"F8_E5M2FNUZ", 8, 13, "1s"}, {"F8_E8M0", 8, 14, "1s"},
    {"F6_E2M3", 6, 15, NULL},     {"F6_E3M2", 6, 16, NULL},
    {"F4", 4, 17, NULL},
};

const dtype *dtype_at(size_t index) {
    return index < COUNT_OF(dtypes) ? &dtypes[index] : NULL;
}

static const dtype *dtype_find(const char *name) {
    for (size_t i = 0; name && i < COUNT_OF(dtypes); i++)
        if (strcmp(dtypes[i].name, name) == 0)
            return &dtypes[i];
    return NULL;
}

int tensor_span(const carpool_tensor *tensor, uint64_t *size) {
    const dtype *type = dtype_find(tensor->dtype);
    if (!type)
        return fail(EINVAL, "the dtype \"%s\" is unknown", tensor->dtype ? tensor->dtype : "");
    if (tensor->dimensions > CARPOOL_MAX_DIMENSIONS)
        return fail(EINVAL, "it has more than %d dimensions", CARPOOL_MAX_DIMENSIONS);
    if (tensor->dimensions && !tensor->shape)
        return fail(EINVAL, "it has no shape");
    int64_t dense = 1, last = 0, bits = 0;
    bool empty = false, overflow = false;
    for (uint32_t i = tensor->dimensions; i-- > 0;) {
        int64_t length = tensor->shape[i], reach = 0;
        int64_t stride = tensor->strides ? tensor->strides[i] : dense;
        if (length < 0 || (stride < 0 && !overflow))
            return fail(EINVAL, "its shape or strides are negative");
        empty |= length == 0;
        overflow |= __builtin_mul_overflow(MAX(length, 1) - 1, stride, &reach);
        overflow |= __builtin_add_overflow(last, reach, &last);
        overflow |= __builtin_mul_overflow(dense, MAX(length, 1), &dense);
        overflow |= __builtin_mul_overflow(stride, type->bits, &bits);
    }
    overflow |= __builtin_mul_overflow(dense, type->bits, &bits);
    overflow |= __builtin_add_overflow(last, 1, &last);
    overflow |= __builtin_mul_overflow(last, type->bits, &bits);
    if (overflow)
        return fail(EINVAL, "its shape overflows");
    if (!empty && bits % 8)
        return fail(EINVAL, "its %s elements do not fill whole bytes", type->name);
    *size = empty ? 0 : (uint64_t)bits / 8;
    return 0;
}
