#pragma once

// The whole library.

#include "shoal/core.h"
#include "shoal/data.h"
#include "shoal/evaluation.h"
#include "shoal/models.h"
#include "shoal/nn.h"
#include "shoal/optim.h"
#include "shoal/run.h"
#include "shoal/trainer.h"
#include "shoal/weights.h"
