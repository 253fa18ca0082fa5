// The profiler's library would crash on this driver. It fails here as it does on a machine without a card.

#include "driver/state.h"

#define DRYFIT_HAS_NOT_STARTED(name) \
  DRYFIT_ENTRY int name() { return 15; }

DRYFIT_HAS_NOT_STARTED(cuptiActivityDisable)
DRYFIT_HAS_NOT_STARTED(cuptiActivityEnable)
DRYFIT_HAS_NOT_STARTED(cuptiActivityEnableCudaEventDeviceTimestamps)
DRYFIT_HAS_NOT_STARTED(cuptiActivityEnableDriverApi)
DRYFIT_HAS_NOT_STARTED(cuptiActivityEnableRuntimeApi)
DRYFIT_HAS_NOT_STARTED(cuptiActivityFlushAll)
DRYFIT_HAS_NOT_STARTED(cuptiActivityPopExternalCorrelationId)
DRYFIT_HAS_NOT_STARTED(cuptiActivityPushExternalCorrelationId)
DRYFIT_HAS_NOT_STARTED(cuptiActivityRegisterCallbacks)
DRYFIT_HAS_NOT_STARTED(cuptiActivityRegisterTimestampCallback)
DRYFIT_HAS_NOT_STARTED(cuptiActivitySetAttribute)
DRYFIT_HAS_NOT_STARTED(cuptiEnableCallback)
DRYFIT_HAS_NOT_STARTED(cuptiEnableDomain)
DRYFIT_HAS_NOT_STARTED(cuptiFinalize)
DRYFIT_HAS_NOT_STARTED(cuptiGetVersion)
DRYFIT_HAS_NOT_STARTED(cuptiSubscribe)
DRYFIT_HAS_NOT_STARTED(cuptiUnsubscribe)
