#pragma once

// The whole library.

#include "shoal/coordinator.h"
#include "shoal/core.h"
#include "shoal/data.h"
#include "shoal/dataset.h"
#include "shoal/distributed.h"
#include "shoal/evaluation.h"
#include "shoal/images.h"
#include "shoal/models.h"
#include "shoal/nn.h"
#include "shoal/numpy.h"
#include "shoal/optim.h"
#include "shoal/plan.h"
#include "shoal/pretrained.h"
#include "shoal/records.h"
#include "shoal/run.h"
#include "shoal/session.h"
#include "shoal/tables.h"
#include "shoal/tfrecord.h"
#include "shoal/trainer.h"
#include "shoal/weights.h"
