#pragma once

#include "narrowgauge/context.h"
#include "narrowgauge/device.h"
#include "narrowgauge/dtype.h"
#include "narrowgauge/error.h"
#include "narrowgauge/generation.h"
#include "narrowgauge/kv_cache.h"
#include "narrowgauge/linear.h"
#include "narrowgauge/model.h"
#include "narrowgauge/model_description.h"
#include "narrowgauge/quantized_weight.h"
#include "narrowgauge/scheme.h"
#include "narrowgauge/tensor.h"
